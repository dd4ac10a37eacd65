"""Issues tokens with PyJWT, for the tests in tokens.rs.

It reads a JSON object of claims, makes a key for each algorithm, and prints a JSON object with, for
each, the public key as PEM and as a JWK, and a token.
"""

import json
import sys

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

request = json.load(sys.stdin)
claims = request["claims"]
issued = {"HS256": {"token": jwt.encode(claims, request["secret"], "HS256")}}
for algorithm, key in {
    "RS256": rsa.generate_private_key(65537, 2048),
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}.items():
    public = key.public_key()
    pem = public.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    jwk = json.loads(jwt.algorithms.get_default_algorithms()[algorithm].to_jwk(public))
    issued[algorithm] = {
        "pem": pem.decode(),
        "jwk": jwk | {"kid": algorithm},
        "token": jwt.encode(claims, key, algorithm, {"kid": algorithm}),
    }
json.dump(issued, sys.stdout)
