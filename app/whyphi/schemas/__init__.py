"""The wire contract: request and response models, and the errors. Imports nothing heavy."""
