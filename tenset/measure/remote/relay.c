/* The module that an RPC session loads. It starts the agent, and passes requests on to it.
 *
 * Kernels cannot run in the session itself: after one crash TVM's server takes no more clients,
 * and one hang holds it until the session expires. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

enum { HEADER_BYTES = 24, FAILED = 1, LATE = 2 };

static pid_t agent;
static int channel;

static void start(const char *path) {
  int ends[2];
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
  chmod(path, 0700);
  if (!(agent = fork())) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], STDIN_FILENO);
    dup2(ends[1], STDOUT_FILENO);
    /* Or a client would not notice that its session has ended. */
    for (int file = STDERR_FILENO + 1; file < 1024; file++) close(file);
    execl(path, "agent", NULL);
    _exit(1);
  }
  close(ends[1]);
  channel = ends[0];
}

/* Returns the signal that ended it. */
static int stop(void) {
  int status = 0;
  if (agent > 0 && !kill(agent, SIGKILL)) waitpid(agent, &status, 0);
  close(channel);
  agent = 0;
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

static int receive(void *data, size_t bytes) {
  for (ssize_t got; bytes; data += got, bytes -= got)
    if ((got = recv(channel, data, bytes, MSG_WAITALL)) <= 0) return 0;
  return 1;
}

static int answer(const void *data, size_t bytes, TVMFFIAny *result) {
  int (*make)(const TVMFFIByteArray *, TVMFFIAny *) = dlsym(RTLD_DEFAULT, "TVMFFIBytesFromByteArray");
  return make(&(TVMFFIByteArray){data, bytes}, result);
}

/* exchange(request: bytes, milliseconds: int) -> the reply. A request starts with the agent's path
 * and a zero. After any failure the agent is a new one. */
int __tvm_ffi_exchange(void *handle, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  const TVMFFIByteArray *request =
      arguments[0].type_index == kTVMFFIBytes ? (void *)(arguments[0].v_obj + 1) : arguments[0].v_ptr;
  if (!agent) start(request->data);
  for (ssize_t done = strlen(request->data) + 1, sent = 0; done < request->size && sent >= 0; done += sent)
    sent = send(channel, request->data + done, request->size - done, MSG_NOSIGNAL);
  int is_late = !poll(&(struct pollfd){channel, POLLIN}, 1, arguments[1].v_int64);
  int64_t header[3];
  char *reply = NULL;
  if (!is_late && receive(header, HEADER_BYTES) && (reply = malloc(HEADER_BYTES + header[2])) &&
      receive(reply + HEADER_BYTES, header[2])) {
    int status = answer(memcpy(reply, header, HEADER_BYTES), HEADER_BYTES + header[2], result);
    free(reply);
    if (header[0]) stop();
    return status;
  }
  free(reply);
  int64_t failure[] = {is_late ? LATE : FAILED, stop(), 0};
  return answer(failure, HEADER_BYTES, result);
}
