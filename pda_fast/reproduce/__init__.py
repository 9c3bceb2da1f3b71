"""`pda-fast reproduce`: the papers' tables and figures, under one protocol."""
