"""Evidence: probes, fingerprints, and the one readout. `faults` draws the conclusions."""
