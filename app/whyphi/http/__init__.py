"""What the API and the console share: who may call, and how bodies are read and sent."""
