"""`diff`: whether newer results are worse than older ones. docs/diff.md gives the reasoning."""
