from feedrate.errors import summarise


def test_a_summary_has_no_signature_of_a_url():
    url = "http://127.0.0.1/b/data.tar?X-Amz-Credential=KEY&X-Amz-Signature=abc"
    assert summarise(OSError(f"why? {url} failed")) == (
        "OSError: why? http://127.0.0.1/b/data.tar?… failed"
    )
