"""What every engine shares: records, statuses, argument handling, precision and the loop over time."""
