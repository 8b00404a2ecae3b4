"""The Ray launcher. Ray finds the machines and starts a host on each; all else is as in a local run."""
