"""What users read: summaries, reports, diagnoses and plots. Nothing here communicates between ranks."""
