"""The process that holds the model, and the runner that replaces it when it fails."""
