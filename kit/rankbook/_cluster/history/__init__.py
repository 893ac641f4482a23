"""The cells and pushes since the ranks started, which reports and audits run again."""
