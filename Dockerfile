# The full image has the C compiler.
FROM python:3.14 AS build
ENV INFERLANE_COMPILE=1
WORKDIR /src
# The environment is made without pip, so the final image carries no installer of ours.
RUN python -m venv --without-pip /opt/inferlane
COPY . .
RUN pip --python /opt/inferlane/bin/python install --no-cache-dir -c requirements.lock '.[kv-events,tracing]'

FROM python:3.14-slim
COPY --from=build /opt/inferlane /opt/inferlane
ENV PATH=/opt/inferlane/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 8080 9090
ENTRYPOINT ["inferlane"]
CMD ["serve", "--host=0.0.0.0"]
