"""Word of a job's end, sent to the job's own receiver and to standing subscriptions."""
