"""The server's side: it sees sums from clients, and never their rows."""
