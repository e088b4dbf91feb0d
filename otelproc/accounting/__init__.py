"""GPU usage accounting: the totals of each job run, their metrics and the job history."""
