"""The Ray launcher. Ray finds the machines and starts an actor on each; all else is as in a local run."""
