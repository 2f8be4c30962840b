"""The process that holds the model, and the executor that replaces it when it fails."""
