"""Indexes long documents with a framework's default settings, and prints what a search finds."""

import json
import sys

FRAMEWORK, URL, QUERY = sys.argv[1:]
TEXTS = json.load(sys.stdin)


def llama_index():
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding

    embedder = OpenAILikeEmbedding("embed", api_base=URL, api_key="unused")
    documents = [Document(text=text) for text in TEXTS]
    index = VectorStoreIndex.from_documents(documents, embed_model=embedder)
    return index.as_retriever().retrieve(QUERY)[0].text


def haystack():
    from haystack import Document
    from haystack.components.embedders import OpenAIDocumentEmbedder, OpenAITextEmbedder
    from haystack.components.preprocessors import DocumentSplitter
    from haystack.components.retrievers.in_memory import InMemoryEmbeddingRetriever
    from haystack.document_stores.in_memory import InMemoryDocumentStore

    place, store = {"model": "embed", "api_base_url": URL}, InMemoryDocumentStore()
    chunks = DocumentSplitter().run([Document(content=text) for text in TEXTS])["documents"]
    chunks = OpenAIDocumentEmbedder(**place).run(chunks)["documents"]
    # After a 400, Haystack only logs, and goes on without the vectors.
    if any(chunk.embedding is None for chunk in chunks):
        sys.exit("Some chunks have no vector.")
    store.write_documents(chunks)
    query = OpenAITextEmbedder(**place).run(QUERY)["embedding"]
    return InMemoryEmbeddingRetriever(store).run(query)["documents"][0].content


print(json.dumps({"llama-index": llama_index, "haystack": haystack}[FRAMEWORK]()))
