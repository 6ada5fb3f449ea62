"""Finding jobs and the audit log's entries by what people remember of them."""

import unicodedata

from tests.app.sites import Site, database_only


def test_a_search_knows_every_scripts_cases_and_a_jobs_file_and_id(tmp_path, urls):
    def found(**wanted):
        return [job["id"] for job in api.get("/v1/jobs", params=wanted).json()["items"]]

    with Site(tmp_path, **database_only(urls)).serving() as (api, worker):
        first = worker.queue("best_v2.pt", name="Über [1.0]* Σοφία")
        second = worker.queue(unicodedata.normalize("NFD", "CAFÉ.pt"))
        for text in ("über", "ÜBER [1.0]*", "σοφΊΑ"):
            assert found(name=text) == found(search=text) == [first]
        for text in ("ü.er", "ü*er", "ü?er", "ü%", "[ü]ber", "ü\\"):
            assert found(search=text) == []
        assert found(search="café") == [second]
        assert found(search="BEST_") == found(search=first) == found(search=first[-6:]) == [first]
        assert found(name="best_") == found(name=first) == found(search=first[-5:]) == []

        api.delete(f"/v1/jobs/{first}")
        wanted = {"name": "über", "action": "job.delete"}
        [entry] = api.get("/v1/audit", params=wanted).json()["items"]
        assert (entry["subject"], entry["subject_name"]) == (first, "Über [1.0]* Σοφία")
