"""What any program needs: errors, the log, files, the Hub and seeds."""
