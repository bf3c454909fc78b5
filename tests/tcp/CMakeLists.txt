farcopy_add_conformance(conformance_tcp SOURCES setups.c SETUPS tcp tls agents)
