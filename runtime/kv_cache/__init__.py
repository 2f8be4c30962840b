"""Says which sequence owns each page, slot and snapshot. The prefix cache is here."""
