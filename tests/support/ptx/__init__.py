"""The PTX executor: it runs the PTX that Triton compiles on the CPU, with checks for races and bounds.

`cards.executed_cards` puts executed cards in the place of real ones.
docs/dev/testing.md says what that can and cannot show.
"""
