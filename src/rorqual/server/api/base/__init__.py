"""Base classes for the requests and responses of all APIs."""
