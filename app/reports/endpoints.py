"""/v1/codes, and a report in its other forms."""

from fastapi import APIRouter

router = APIRouter(tags=["reports"])
