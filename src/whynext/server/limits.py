"""The service's stated limits."""

MAX_BODY_BYTES = 1_000_000
MAX_K = 500
MAX_BATCH_QUERY_COUNT = 100
MAX_BATCH_ROW_COUNT = 5_000
MAX_SESSION_ITEM_COUNT = 500
MAX_LISTED_ID_COUNT = 50_000
MAX_CONDITION_COUNT = 50
MAX_TEXT_LENGTH = 1_000
MAX_SEARCH_LENGTH = 200

MAX_QUEUE_SIZE = 256
"""Requests that may wait for the model. Batches and long lists also share this budget, counted in queries."""
ROWS_PER_QUEUE_SLOT = 50
QUEUE_TIMEOUT_SECONDS = 10
TURN_SECONDS = 0.05
"""After this time, a request's turn on the model's thread takes on no further query."""
MAX_TURN_QUERY_COUNT = 34
MAX_TURN_ROW_COUNT = 1_000

MAX_CONNECTION_COUNT = 1_000
REQUEST_TIMEOUT_SECONDS = 10.0
"""For a request's headers and body to arrive, counted from the connection's start or its previous response."""
MIN_BODY_BYTES_PER_SECOND = 10_000
"""Each such amount of a request's body adds one second to its timeout."""
WRITE_TIMEOUT_SECONDS = 20.0
"""For a client to accept any further byte of a response."""
MAX_PIPELINED_REQUEST_COUNT = 100
SHUTDOWN_TIMEOUT_SECONDS = 15
