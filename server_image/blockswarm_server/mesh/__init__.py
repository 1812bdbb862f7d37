"""How the processes of one swarm find, trust and talk to each other."""
