"""The backend protocols, and the pool of replicas that speak them."""
