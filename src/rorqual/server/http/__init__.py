"""The HTTP layer under the APIs: connections, access control, admission, errors and shutdown."""
