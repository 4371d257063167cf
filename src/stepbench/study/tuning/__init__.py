"""`tune`: the search for the best set-up of one model."""
