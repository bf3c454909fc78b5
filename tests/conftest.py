import os
import secrets

# Or a listener would make a token in the home of whoever runs the tests.
os.environ["FARCOPY_TOKEN"] = secrets.token_hex()
