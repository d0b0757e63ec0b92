"""Models that live elsewhere: registries and Hugging Face. Blocking code, meant for a job's process."""

OLLAMA_VERSION = "0.40.10"  # whose interface Pannier offers; clients and Ollama's registry gate features on it
HUB_HOSTS = ("hf.co", "huggingface.co")
