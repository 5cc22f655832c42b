FROM scratch
COPY busybox /bin/
RUN ["/bin/busybox", "--install", "-s", "/bin"]
COPY ask /
# The count is only in the server's memory.
CMD n=0; while n=$((n + 1)); do echo "visit $n" | nc -l -p 80; done
