"""`rankbook.plan`, `%%plan` and `rankbook plan`: what code would send and hold on many ranks."""
