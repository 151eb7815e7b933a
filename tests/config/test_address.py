"""Every form of URL. These are only parsed: nothing here connects."""

import traceback
from itertools import product
from urllib.parse import quote

import pytest

from runfold.config.redis.address import Address

SECRET = "s3cretw0rd"


@pytest.mark.parametrize(
    ("url", "topology", "hosts", "options"),
    [
        ("redis://h", "single", [("h", 6379)], {}),
        (" REDIS://my_host.example:1/2/\n", "single", [("my_host.example", 1)], {"db": 2}),
        ("redis://[::1]:7000?db=3", "single", [("::1", 7000)], {"db": 3}),
        ("redis://:pw@h", "single", [("h", 6379)], {"password": "pw"}),
        ("redis://u:p%2Fw:[@@h", "single", [("h", 6379)], {"username": "u", "password": "p/w:[@"}),
        ("redis://h?password=p@w&protocol=3", "single", [("h", 6379)], {"password": "p@w"}),
        (
            "rediss://h:1?ssl_ca_certs=/ca.pem&ssl_check_hostname=False",
            "single",
            [("h", 1)],
            {"ssl": True, "ssl_ca_certs": "/ca.pem", "ssl_check_hostname": False},
        ),
        (
            "unix://:pw@/run/my%20redis.sock?db=1",
            "single",
            [],
            {"password": "pw", "unix_socket_path": "/run/my redis.sock", "db": 1},
        ),
        (
            "redis+sentinel://u:pw@a,b:2/main/4?sentinel_password=s",
            "sentinel",
            [("a", 26379), ("b", 2)],
            {"username": "u", "password": "pw", "db": 4, "sentinel_password": "s"},
        ),
        ("redis+cluster://a:1, [::1]:2/0", "cluster", [("a", 1), ("::1", 2)], {}),
        ("rediss+cluster://a:1", "cluster", [("a", 1)], {"ssl": True}),
    ],
)
def test_each_form_of_url_is_understood(url, topology, hosts, options):
    address = Address.parse(url)
    assert (address.topology, list(address.hosts), address.options) == (topology, hosts, options)
    assert address.service == ("main" if topology == "sentinel" else "")


def test_what_is_shown_is_the_url_without_credentials_or_query():
    assert str(Address.parse("rediss://u:pw@h:1/2?ssl_password=x")) == "rediss://h:1/2"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "must start with redis://"),
        ("h:6379", "must start with redis://"),
        ('"redis://h"', "must start with redis://"),
        ("http://h", "must start with redis://"),
        ("redis://", "names no host"),
        ("redis://h:port", "port in the URL is not a number"),
        ("redis://h:65536", "port in the URL is not a number"),
        ("redis://${HOST}:1", "not a host name"),
        ("redis://10.0..5", "a part that is empty"),
        ("redis://:a\udcff@h", "not UTF-8"),
        ("redis://h/first", "database in the URL is not a number"),
        ("redis://a,b", "several hosts need"),
        ("redis://h?timeout=1", "unknown option"),
        ("redis://h?ssl_ca_certs=x", "must start with rediss"),
        ("redis://h/0&db=1", "options go after a ?"),
        ("redis://:a/b@h", "percent-encode"),
        ("redis://h?password=a#", "percent-encode"),
        ("unix://run/redis.sock", "three slashes"),
        ("redis+sentinel://a:1", "needs a service"),
        ("redis+cluster://a:1/1", "only database 0"),
    ],
)
def test_a_mistake_in_a_url_is_named(url, message):
    with pytest.raises(ValueError, match=message):
        Address.parse(url)


def test_an_encoded_password_may_hold_any_character():
    password = "".join(map(chr, range(32, 127))) + "é"
    address = Address.parse(f"redis://:{quote(password, safe='')}@h")
    assert address.options == {"password": password}


def mistyped_urls():
    marks = ["", *"/?#@:[],&=;% \t", "?db=", "//"]
    passwords = [f"{SECRET}{a}{SECRET}{b}{SECRET}" for a, b in product(marks, marks)]
    passwords += [f"1{mark}{SECRET}" for mark in marks]  # It starts like a port.
    places = ["redis://{}h:1/0", "redis+sentinel://{}h:1,i:2/main", "redis+cluster://{}h:1"]
    places.append("unix://{}/run/redis.sock")
    for place, user in product(places, ["", "user"]):
        yield from (place.format(f"{user}:{password}@") for password in passwords)
        url = place.format(f"{user}:{SECRET}@")
        yield from (url.replace("://", typo) for typo in (":/", ":", "//", ":///", ";//", ""))
        yield from (url.replace("@", typo) for typo in ("%40", ":", "@@", " "))
        yield from (place.format("") + f"{mark}password={SECRET}" for mark in marks)
        yield from (
            place.format("") + f"?{name}={SECRET}" for name in ("pass", "db", "ssl_password")
        )
        yield place.format("") + f"?{SECRET}"


def test_a_password_never_shows_however_it_is_mistyped():
    leaks = []
    for url in mistyped_urls():
        try:
            address = Address.parse(url)
            output = f"{address} {address!r} {address.options.get('unix_socket_path')}"
        except ValueError as error:
            output = "".join(traceback.format_exception(error, limit=0))
        if SECRET in output:
            leaks.append(url)
    assert not leaks
