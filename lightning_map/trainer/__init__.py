"""The two things `log_to` needs of a Lightning trainer. Neither Lightning package is imported, so both are served."""
