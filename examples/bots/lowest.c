// Always the lowest legal move, as a stdio: bot. Build it with: cc -o lowest lowest.c
#include <stdio.h>
#include <string.h>

int main(void) {
  char *line = NULL;
  for (size_t size = 0; getline(&line, &size, stdin) > 0; fflush(stdout)) {
    int action = 0;
    for (char *at = strstr(line, "\"mask\": ["); at && *at != 't'; at++) action += *at == ',';
    printf("%d\n", action);  // The place of the mask's first `true`.
  }
}
