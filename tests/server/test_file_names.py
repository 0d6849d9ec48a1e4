"""Every name that the listing shows can be downloaded, replaced and deleted."""

import io
import tarfile
from urllib.parse import quote

NAMES = [
    *(
        "a",
        "a\n",
        "\n",
        "a\nb",
        "\na",
        "a\r\n",
        "a\rb",
        "dir\n/a\n",
        "tab\t",
        " a ",
        "\x7f\x01",
        "\u2028\x85",
    ),
    *(
        "100%",
        "%41",
        "%0A",
        "a#b",
        "a?b=c",
        "a+b;c",
        "a\\b",
        '"',
        "...",
        "é🌍",
        "\udcff",
        "dir\udce9/\udc80\n",
        "\\xfe",
    ),
    *("workspace.tar.gz", "workspace/a", "files/a"),
]


async def test_odd_names(served):
    archive, base = io.BytesIO(), "/api/sessions/main"
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for number, name in enumerate(NAMES):
            member = tarfile.TarInfo(name)
            member.size = 1
            tar.addfile(member, io.BytesIO(bytes([number])))
    (await served.http.put(f"{base}/workspace.tar.gz", content=archive.getvalue())).raise_for_status()

    async def listed():
        found, cursor = [], ""
        while cursor is not None:
            page = await served.http.get(f"{base}/files", params={"limit": 5, "cursor": cursor})
            found += [f"{base}/files/{quote(each['path'])}" for each in page.json() if each["type"] == "file"]
            cursor = page.headers.get("x-next-cursor")
        return found

    urls = await listed()
    assert sorted([(await served.http.get(url)).content for url in urls]) == [
        bytes([n]) for n in range(len(NAMES))
    ]
    for url in urls:
        (await served.http.put(url, content=url)).raise_for_status()
    assert await listed() == urls
    for url in urls:
        assert (await served.http.get(url)).text == url
        (await served.http.delete(url)).raise_for_status()
    assert await listed() == []
