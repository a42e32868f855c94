"""The client's side: the only code that touches its rows."""
