"""Evidence and verdicts: probes, fingerprints and fault reports."""
