"""General helpers that know nothing of models: errors, logging, files, the Hub, child processes and seeds."""
