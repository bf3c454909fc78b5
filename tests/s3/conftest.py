import os

# The tests in there need a server, which `run` starts for them.
collect_ignore = [] if "S3_FAULTY_ENDPOINT" in os.environ else ["store"]
