"""Users' arrays and tables: reading them, matching them to plates, and putting new ones in their place."""
