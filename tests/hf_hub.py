"""A Hugging Face Hub on loopback, which lists, redirects, expires and throttles as the real one."""

import contextlib
import hashlib
import json
import threading
import time
from types import SimpleNamespace
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from stores import answering, reply

NAME, TOKEN, SIGNATURE = "owner/set", "hf_hushhushhush", "sealed"
URL = f"hf://datasets/{NAME}"
_IN_GIT = (".md", ".csv", ".json", ".jsonl", ".txt")  # All else is stored as a large file.


def _refusal(status, code=None, message="No."):
    return reply(status, x_error_message=message, **({"x_error_code": code} if code else {}))


def _content(body, span, **headers):
    if not span:
        return reply(200, body, **headers)
    first, last = map(int, span.removeprefix("bytes=").split("-"))
    served = f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}"
    return reply(206, body[first : last + 1], content_range=served, **headers)


def _git_id(body):
    return hashlib.sha1(b"blob %d\0%s" % (len(body), body)).hexdigest()


class Hub:
    """One dataset. `access` is "public", "private" or "gated", and `tokens` says who may read it.

    `resolves` has the path of each request that counts against the limit, and `downloads` has each
    request to the other host.
    """

    def __init__(self):
        self.commits, self.branches, self.blobs, self._ids = {}, {}, {}, {}
        self.access, self.tokens = "public", {TOKEN: True, "hf_stranger": False}
        self.page_size, self.delay, self.tamper = 1000, 0, lambda *_: None
        self.requests, self.resolves, self.downloads, self.throttled = [], [], [], 0
        self.endpoint = self.cdn = ""
        self.before_download = lambda _: time.sleep(self.delay)
        self._generation, self._lock = 0, threading.Lock()
        self.limit(3000, 300)

    def push(self, files, branch="main"):
        """Commit files on top of a branch, and return the commit."""
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = self.commits.get(self.branches.get(branch), {}) | files
        self.branches[branch] = commit
        self._ids |= {id(body): hashlib.sha256(body).hexdigest() for body in files.values()}
        self.blobs |= {self._ids[id(body)]: body for body in files.values()}
        return commit

    def upload(self, folder, prefix=""):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.push({prefix + p.relative_to(folder).as_posix(): p.read_bytes() for p in files})
        return f"{URL}/{prefix}".rstrip("/")

    def expire(self):
        """Refuse all the signed URLs that have been given out."""
        self._generation += 1

    def limit(self, resolves, seconds):
        self._quota, self._seconds, self._window = resolves, seconds, (time.monotonic(), 0)

    @property
    def downloaded_bytes(self):
        return sum(each.size for each in self.downloads)

    def answer(self, handler):
        request = self._request(handler)
        self.requests.append(request)
        right = self._right_answer(request)
        return self.tamper(request, right) or right

    def answer_download(self, handler):
        request = self._request(handler)
        self.before_download(request)
        if request.query.get("Signature") != f"{SIGNATURE}{self._generation}":
            sent = reply(403, b"<Error><Code>AccessDenied</Code></Error>")
        else:  # Its ETag is not the one that the Hub lists.
            sent = _content(self.blobs[request.path[1:]], request.range, etag='"another"')
        request.size = len(sent.body) * (sent.status < 300)
        self.downloads.append(request)
        return sent

    def _request(self, handler):
        address = urlsplit(handler.path)
        return SimpleNamespace(
            method=handler.command,
            path=address.path,
            query=dict(parse_qsl(address.query)),
            range=handler.headers.get("Range"),
            token=handler.headers.get("Authorization", "").removeprefix("Bearer "),
        )

    def _right_answer(self, request):
        path = request.path.replace("/api/resolve-cache/", "/cached/").removeprefix("/api")
        kind, _, path = path.lstrip("/").partition("/")
        owner, name, *rest = path.removeprefix("datasets/").split("/")
        action, revision, *names = map(unquote, ["cached"] * (kind == "cached") + rest + ["", ""])
        file = "/".join(names).rstrip("/")
        if request.token and request.token not in self.tokens:
            return _refusal(401, message="Invalid credentials in Authorization header")
        if f"{owner}/{name}" == "former/set":
            query = urlencode(request.query)
            return reply(307, location=f"{request.path.replace('former/', 'owner/')}?{query}")
        may_read = self.access == "public" or self.tokens.get(request.token)
        if f"{owner}/{name}" != NAME or (self.access == "private" and not may_read):
            return _refusal(404, "RepoNotFound") if request.token else _refusal(401)
        if not may_read and action not in ("revision", "tree"):
            return _refusal(403 if request.token else 401, "GatedRepo")
        if action == "auth-check":
            return reply(200, b"OK")
        if (commit := self.branches.get(revision or "main", revision)) not in self.commits:
            return _refusal(404, "RevisionNotFound")
        if action in ("", "revision"):
            info = {"id": NAME, "sha": commit, "gated": self.access == "gated" and "manual"}
            return reply(200, json.dumps(info).encode())
        if action == "tree":
            return self._tree(request, commit, file)
        return self._throttle() or self._file(request, commit, file, action)

    def _throttle(self):
        with self._lock:
            now, (began, used) = time.monotonic(), self._window
            began, used = (began, used) if now < began + self._seconds else (now, 0)
            self._window = began, used + 1
            if used < self._quota:
                return None
            self.throttled += 1
        return reply(
            429,
            ratelimit=f'"resolvers";r=0;t={int(began + self._seconds - now)}',
            ratelimit_policy=f'"fixed window";"resolvers";q={self._quota};w={int(self._seconds)}',
        )

    def _file(self, request, commit, file, action):
        self.resolves += [file] * (action == "resolve")
        if (body := self.commits[commit].get(file)) is None:
            return _refusal(404, "EntryNotFound")
        about = {"x_repo_commit": commit}
        if action == "cached":
            return _content(body, request.range, etag=f'"{_git_id(body)}"', **about)
        if file.endswith(_IN_GIT):
            place = f"/api/resolve-cache/datasets/{NAME}/{commit}/{quote(file, '')}"
            return reply(307, location=place, **about)
        oid = self._ids[id(body)]
        place = f"{self.cdn}/{oid}?Expires=1&Signature={SIGNATURE}{self._generation}"
        return reply(
            302, location=place, x_linked_etag=f'"{oid}"', x_linked_size=len(body), **about
        )

    def _tree(self, request, commit, folder):
        lead, entries = folder and f"{folder}/", {}
        is_deep = request.query.get("recursive", "").lower() == "true"
        for path, body in sorted(self.commits[commit].items()):
            parts = path.removeprefix(lead).split("/") if path.startswith(lead) else []
            for depth in range(1, len(parts) + 1)[: None if is_deep else 1]:
                name = lead + "/".join(parts[:depth])
                entries[name] = {"type": "directory", "path": name, "oid": "0" * 40, "size": 0}
            if path in entries:
                entries[path] |= {"type": "file", "size": len(body)}
                if path.endswith(_IN_GIT):
                    entries[path]["oid"] = _git_id(body)
                else:
                    large = {"oid": self._ids[id(body)], "size": len(body), "pointerSize": 134}
                    entries[path]["lfs"] = large
        if folder and not entries:
            return _refusal(404, "EntryNotFound")
        start = int(request.query.get("cursor", 0))
        end, links = start + self.page_size, {}
        if end < len(entries):
            query = urlencode(request.query | {"cursor": end})
            links["link"] = f'<{self.endpoint}{request.path}?{query}>; rel="next"'
        return reply(200, json.dumps(list(entries.values())[start:end]).encode(), **links)


@contextlib.contextmanager
def running_hub():
    hub = Hub()
    with answering(hub.answer) as hub.endpoint, answering(hub.answer_download) as hub.cdn:
        yield hub
