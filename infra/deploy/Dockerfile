# From the repository's root: docker build -f infra/deploy/Dockerfile -t surefill .

# The full image has a compiler, for a dependency that has no wheel for this platform.
FROM python:3.11-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/surefill \
 && /opt/surefill/bin/pip install --no-cache-dir --constraint constraints.txt '.[kms]'

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --home-dir /data --create-home surefill
COPY --from=build /opt/surefill /opt/surefill
# Beyond loopback, the executor starts only with an API_TOKEN.
ENV PATH=/opt/surefill/bin:$PATH HOST=0.0.0.0
USER 10001
WORKDIR /data
EXPOSE 8080 8081
ENTRYPOINT ["surefill"]
CMD ["executor"]
