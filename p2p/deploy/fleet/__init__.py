"""One OpenAI endpoint in front of replicas that follow the load."""
