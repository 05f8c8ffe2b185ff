"""What a page of the prefix cache is found by."""

import hashlib
from array import array
from collections.abc import Sequence


class PrefixKeys:
    """`keys[n]` is a digest of the adapter, the salt, and all tokens and images to the end of the full page n."""

    def __init__(
        self,
        tokens: array,
        page_size: int,
        images: Sequence[tuple[int, bytes]] = (),
        salt: str | None = None,
        adapter: bytes = b"",
    ) -> None:
        """`tokens` may go on growing. An image is its first position and a digest of its pixels.

        `adapter` is a digest of its content, since a name may come to mean other weights.
        """
        self._tokens, self._page_size, self._images = tokens, page_size, images
        root = b"" if salt is None else hashlib.sha256(b"salt" + salt.encode(errors="surrogatepass")).digest()
        self._chain = [hashlib.sha256(b"adapter" + adapter + root).digest() if adapter else root]

    def __getitem__(self, page: int) -> bytes:
        while len(self._chain) <= page + 1:
            end = len(self._chain) * self._page_size
            start = end - self._page_size
            digest = hashlib.sha256(self._chain[-1])
            digest.update(self._tokens[start:end])
            for position, pixels in self._images:
                if start <= position < end:
                    digest.update(position.to_bytes(4) + pixels)
            self._chain.append(digest.digest())
        return self._chain[page + 1]
