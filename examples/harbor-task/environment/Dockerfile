FROM busybox:1.37
WORKDIR /app
COPY numbers.txt .
RUN echo 2 >>numbers.txt
