"""The systems that we compare with. Each listens and connects on loopback only."""

# Processes that take turns on the same cores lose time to each other's spinning OpenMP threads. llama.cpp RPC is
# quickest with counts from 300 to 3,000, and Petals is no slower with this one than with 10,000.
SHORT_SPIN = {"GOMP_SPINCOUNT": "1000"}
