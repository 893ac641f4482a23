"""Takes secrets and personal details out of the reports and recordings that people share."""
