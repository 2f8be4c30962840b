"""The load options, and the checks that turn them into a model, a drafter and the inputs of the memory plan."""
