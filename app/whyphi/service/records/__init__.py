"""Use cases about records and the audit trail."""
