"""From invoices, or a user's own triples, to the collaborative knowledge graph."""
