optimizer = torch.optim.AdamW(model.parameters())
for step in range(3):
    loss = model(torch.randn(4, 32, 128, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: {loss.item():.3f}")
