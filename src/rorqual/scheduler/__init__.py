"""Requests, admission, pages and the prefix index. Counts tokens and pages; never imports torch."""
